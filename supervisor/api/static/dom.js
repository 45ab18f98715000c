// Builds elements, and brings the page level with them without disturbing the reader.

const SVG = "http://www.w3.org/2000/svg";
const DRAWN = ["svg", "path"];

/**
 * A string child is always text. `key` gives an element an identity across refreshes, `css` sets
 * styles, `on` sets handlers, and `island` is an element that manages its own contents.
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = DRAWN.includes(tag)
    ? document.createElementNS(SVG, tag)
    : document.createElement(tag);
  const given = children[0]?.constructor === Object ? children.shift() : {};
  const { key, css = {}, on = {}, island, class: extra, ...attributes } = given;
  const names = [...classes, extra].filter(Boolean).join(" ");
  if (names) element.setAttribute("class", names);
  for (const [name, value] of Object.entries(attributes)) {
    if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  for (const [name, value] of Object.entries(css)) element.style.setProperty(name, value);
  Object.assign(element, { identity: key ?? selector, on, island });
  for (const type of Object.keys(on)) element[`on${type}`] = on[type];
  element.append(...children.flat(Infinity).filter(isShown));
  return element;
}

function isShown(value) {
  return value !== null && value !== undefined && value !== false && value !== "";
}

/** Changes only what differs, so focus, selection and scroll positions survive. */
export function show(parent, ...children) {
  patchChildren(parent, h("div", children));
}

function patchChildren(parent, model) {
  const spare = new Map();
  for (const node of parent.childNodes) {
    spare.set(identity(node), [...(spare.get(identity(node)) ?? []), node]);
  }
  const pairs = [...model.childNodes].map((node) => [spare.get(identity(node))?.shift(), node]);
  for (const node of [...spare.values()].flat()) node.remove();

  let place = parent.firstChild;
  for (const [kept, wanted] of pairs) {
    // Moving an element drops its focus, so what stands in its way is moved instead.
    while (kept && kept !== place && (kept.contains(document.activeElement) || isSelected(kept))) {
      const obstacle = place;
      place = place.nextSibling;
      parent.append(obstacle);
    }
    if (kept === place) place = place.nextSibling;
    else parent.insertBefore(kept ?? wanted, place);
    if (kept) patch(kept, wanted);
    else settleIslands(wanted);
  }
}

function identity(node) {
  return `${node.nodeName} ${node.identity ?? ""}`;
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

function patch(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data && !isSelected(node)) node.data = model.data;
    return;
  }
  // Whether something is folded is the reader's choice, once it is on the page.
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name) && name !== "open") node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) === value || name === "open") continue;
    // The content security policy allows styles only through the object model.
    if (name === "style") node.style.cssText = value;
    else node.setAttribute(name, value);
  }
  for (const type of Object.keys({ ...node.on, ...model.on })) node[`on${type}`] = model.on[type];
  node.on = model.on;
  // Read first, since patching a select takes options from its model.
  const { value } = model;
  if (!model.island) patchChildren(node, model);
  else if (node.firstChild !== model.island) node.replaceChildren(model.island);
  // Fields show what the address says, whatever was typed or chosen in them before.
  if (node.matches("input, select") && node.value !== value) node.value = value;
}

function settleIslands(node) {
  if (node.island) node.append(node.island);
  else for (const child of node.children ?? []) settleIslands(child);
}
