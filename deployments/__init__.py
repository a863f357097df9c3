"""The shipped deployments and automations, and the commands that install and serve them."""
