"""Turn HTML into the Markdown of what a reader would see. Nothing in it is run or fetched."""

import re

from bs4 import BeautifulSoup
from markdownify import MarkdownConverter

_UNSEEN = "script, style, noscript, template, svg, iframe, [hidden]"


def page_text(html: str) -> str:
    page = BeautifulSoup(html, "lxml")
    for element in page.select(_UNSEEN):
        element.extract()
    for image in page.select("img"):
        image.replace_with(f"[Image: {image['alt']}]" if image.get("alt") else "")
    for title in page.select("title"):
        title.name = "p"
    converter = MarkdownConverter(
        heading_style="atx", strip=["a"], table_infer_header=True, escape_asterisks=False, escape_underscores=False
    )
    return re.sub(r"\n{3,}", "\n\n", converter.convert_soup(page)).strip()
