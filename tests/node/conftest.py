# They need root or a cluster, so pytest takes them only where the command line names them.
collect_ignore = ["machine", "suite"]
