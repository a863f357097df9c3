"""Find, check and show COCO data sets. Importing this loads nothing heavy."""
