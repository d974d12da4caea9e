"""The running operator: it observes, asks `decide`, acts and writes status."""
