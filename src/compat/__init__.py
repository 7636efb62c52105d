"""Ways into nnopt that follow another library's interface."""
