"""What runs in the Jobs: fetching, exporting, patching and building."""
