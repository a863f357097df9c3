"""A synthetic COCO-format data set, and a script that trains on any data set in that format."""
