"""The only code that uses peft or one of transformers' model classes."""
