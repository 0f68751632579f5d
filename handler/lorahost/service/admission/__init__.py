"""Decides who goes next and who is refused, for all that tenants share. `admission` joins the parts."""
