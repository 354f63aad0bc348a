"""What our models need in order to work with other libraries. A checkpoint carries the files that its model uses."""
