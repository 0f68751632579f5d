"""From a parsed adapter of any format to the tensors and files of the prepared adapter."""
