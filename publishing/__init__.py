"""Taking a finished model to other people: its card, the Hub, an endpoint and a Space."""
