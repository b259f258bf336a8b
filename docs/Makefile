SPHINXBUILD ?= python3 -m sphinx

.PHONY: html clean

html:
	$(SPHINXBUILD) -M html . _build -W --keep-going -q

clean:
	rm -rf _build
