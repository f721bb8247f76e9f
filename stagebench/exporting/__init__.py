"""What `export` writes from the folder of a study or a suite. It needs neither PyTorch nor the study."""
