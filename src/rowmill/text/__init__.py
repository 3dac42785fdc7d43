"""Text to tokens and back: the tokenizer, prompts, schemas, tool calls and thoughts."""
