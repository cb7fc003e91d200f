"""Makes gymnasium envs from the settings, and steps many of them as one."""
