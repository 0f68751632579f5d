"""Decides who goes next, and who is refused, for everything that tenants share. `admission` joins the parts."""
