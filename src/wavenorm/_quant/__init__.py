"""The quantizing forms of the row norms. They run the row kernel with a quantizing last step."""
