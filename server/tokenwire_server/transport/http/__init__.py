"""HTTP: the APIs of OpenAI and of Hugging Face endpoints, metrics and readiness."""
