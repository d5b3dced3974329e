// Making elements. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** Set the text of `root`'s descendants, by class. */
export function fill(root, texts) {
  for (const [name, text] of Object.entries(texts)) {
    root.querySelector(`.${name}`).textContent = text;
  }
}
