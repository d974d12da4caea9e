"""One reconciler for each kind. Each observes, asks `decide`, acts and writes status."""
