"""One module for each task, with its `CASES` for a GPU and its `SMALL` ones for any machine."""
