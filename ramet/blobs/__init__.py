"""The blob store, and the format of what is kept in it."""
