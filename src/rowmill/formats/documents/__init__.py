"""The text of PDF, Word, HTML and text files, as a person sees it."""
