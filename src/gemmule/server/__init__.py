"""The HTTP server: OpenAI's and Ollama's APIs and a web page, as thin translations to one kind of request."""
