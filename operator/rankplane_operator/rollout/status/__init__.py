"""The resources' statuses and events. Nothing here changes the record."""
