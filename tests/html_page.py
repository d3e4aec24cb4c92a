"""The HTML page of a result, parsed."""

from html.parser import HTMLParser

from cacheoracle.report.html import render_html


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.words, self.source = [], [], render_html(result)
        self.feed(self.source)
        self.text = " ".join(" ".join(self.words).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words.append(data)

    def drawn(self, tag, kind):
        return [attributes for name, attributes in self.tags if name == tag and attributes.get("class") == kind]
