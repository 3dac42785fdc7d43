"""File jobs and questions over documents."""
