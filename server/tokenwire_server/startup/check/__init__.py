"""--check: compares the server's answers with those of transformers and peft."""
