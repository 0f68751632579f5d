"""`lorahost check --against-peft`: the same prompts through the real engine and through PEFT."""
