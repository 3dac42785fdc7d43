"""The OpenAI API over HTTP, and plain text over TCP."""
