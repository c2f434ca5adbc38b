"""The web page, in Chromium. As a package, its tests share one browser that ends with them."""
