"""Starting, limiting and ending the processes that run tasks."""
