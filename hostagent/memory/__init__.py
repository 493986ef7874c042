"""Guest memory at rest: layers of changed pages, and the files that restores map."""
