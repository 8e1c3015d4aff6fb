"""What `--help` shows. `pages` has the groups and the examples, and `text` lays them out."""
