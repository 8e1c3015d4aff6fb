"""OpenAI's Responses. What it stores, and what it refers to, is the concern of api/stored/."""
