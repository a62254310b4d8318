"""From text to sections and a message, with every value held to the schema."""
