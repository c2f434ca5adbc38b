"""From text and chats to tokens, and from tokens back to text."""
