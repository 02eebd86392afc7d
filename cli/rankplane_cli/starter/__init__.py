"""`rankplane init`: from an export and its tables to a folder that serves."""
