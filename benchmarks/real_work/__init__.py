"""Small LoRAs doing the work they were trained for, beside llama.cpp."""
