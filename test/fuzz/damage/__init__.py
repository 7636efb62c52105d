"""Ways of damaging a model file. Each takes `Choices` and the file, and gives the new bytes."""
