// Runs in every frame before the page's own scripts. It lists what is on screen, and finds where to act on it.
(() => {
  const agent = (window.__agentRl ??= {});
  const ROLES = /^(button|link|checkbox|radio|switch|tab|menuitem\w*|option|treeitem|combobox|textbox|searchbox|slider)$/;
  const TAGS = { BUTTON: "button", SUMMARY: "button", SELECT: "select", TEXTAREA: "textarea" };
  const TEXT_INPUTS = ["text", "search", "email", "url", "tel", "number"];
  const BUTTON_INPUTS = ["button", "submit", "reset", "image"];
  const PRESSES = ["click", "mousedown", "mouseup", "pointerdown", "pointerup"];
  const LONGEST_CLICKABLE = 200;

  // A page cannot be asked afterwards for its listeners or its closed shadow roots.
  const listened = new WeakSet();
  const roots = new WeakMap();
  const { addEventListener } = EventTarget.prototype;
  EventTarget.prototype.addEventListener = function (type, ...rest) {
    if (this instanceof Element && PRESSES.includes(type)) listened.add(this);
    return addEventListener.call(this, type, ...rest);
  };
  const { attachShadow } = Element.prototype;
  Element.prototype.attachShadow = function (options) {
    const root = attachShadow.call(this, options);
    roots.set(this, root);
    agent.watch(root);
    return root;
  };

  const rootOf = (element) => roots.get(element) ?? element.shadowRoot;
  const parentOf = (node) => node.assignedSlot ?? node.parentElement ?? node.getRootNode().host;
  const childrenOf = (element) => {
    const slotted = element.assignedNodes?.() ?? [];
    return slotted.length ? slotted : (rootOf(element) ?? element).childNodes;
  };
  const tidy = (text) => (text ?? "").replace(/\s+/g, " ").trim();
  /** Tidies each cell of a line. The tabs between cells stay, so that an empty cell keeps its column. */
  const tidyLine = (line) => line.split("\t").map(tidy).join("\t").trimEnd();
  const isShown = (element) => {
    const box = element.getBoundingClientRect();
    return box.width > 1 && box.height > 1 && element.checkVisibility({ visibilityProperty: true });
  };
  /** Returns whether `content-visibility` hides what an element holds. It has no effect on an inline element. */
  const hidesContents = (style) => style.contentVisibility === "hidden" && !["inline", "contents"].includes(style.display);
  agent.focused = () => {
    let element = document.activeElement;
    while (element && rootOf(element)?.activeElement) element = rootOf(element).activeElement;
    return element;
  };
  /** A label stands in for a checkbox that its page has hidden and drawn itself. */
  const fieldOf = (element) => (element.tagName === "LABEL" && element.control) || element;

  function roleOf(element) {
    const role = element.getAttribute("role") ?? "";
    if (element.tagName === "INPUT") {
      if (BUTTON_INPUTS.includes(element.type)) return "button";
      return TEXT_INPUTS.includes(element.type) ? "textbox" : element.type;
    }
    if (element.tagName in TAGS) return TAGS[element.tagName];
    if (ROLES.test(role)) return role;
    if (element.tagName === "A" && element.hasAttribute("href") && role !== "presentation") return "link";
    if (element.isContentEditable && !element.parentElement?.isContentEditable) return "textbox";
    if (element.tagName === "LABEL" && element.control && !isShown(element.control)) return roleOf(element.control);
    return null;
  }

  function looksClickable(element, style) {
    if (element === document.body || (element.tagName === "LABEL" && element.control)) return false;
    const isPointed = style.cursor === "pointer" && getComputedStyle(parentOf(element)).cursor !== "pointer";
    return isPointed || listened.has(element) || Boolean(element.onclick);
  }

  function labelsOf(field) {
    const before = field.previousElementSibling;
    const isLoose = field.labels && before?.tagName === "LABEL" && !before.control;
    return field.labels?.length ? [...field.labels] : isLoose && roleOf(field) !== "button" ? [before] : [];
  }

  function nameOf(field, text) {
    const ids = field.getAttribute("aria-labelledby")?.split(/\s+/) ?? [];
    const labels = [...ids.map((id) => field.getRootNode().getElementById(id)), ...labelsOf(field)].filter(Boolean);
    const words = (node) => (node === field ? "" : (node.data ?? [...node.childNodes].map(words).join("")));
    const names = [
      field.getAttribute("aria-label"),
      [...new Set(labels)].map(words).join(" "),
      BUTTON_INPUTS.includes(field.type) && field.tagName === "INPUT" ? field.value || field.type : text,
      ...["placeholder", "alt", "title"].map((attribute) => field.getAttribute(attribute)),
    ];
    return names.map(tidy).find(Boolean) ?? "";
  }

  /** Returns whether a control has opened what it holds, or undefined if it is not one that opens. */
  function isExpanded(field, role) {
    const stated = field.getAttribute("aria-expanded");
    if (stated === "true" || stated === "false") return stated === "true";
    if (field.tagName === "SUMMARY") return field.parentElement.open;
    // A tree without ARIA attributes is made of nested lists, and only an icon tells an open folder from a closed one.
    const item = role === "clickable" ? field.closest("li") : null;
    const sublist = item?.querySelector(":scope > :is(ul, ol)");
    if (!sublist || sublist.contains(field) || !tidy(item.textContent).startsWith(tidy(field.textContent))) return undefined;
    return sublist.checkVisibility({ visibilityProperty: true }) && !hidesContents(getComputedStyle(sublist));
  }

  function describe(element, role, text) {
    const field = fieldOf(element);
    const says = (state) => field.getAttribute(`aria-${state}`) === "true";
    const options = role === "select" ? [...field.options] : [];
    const takesText = agent.takesText(field);
    const chosen = options.filter((option) => option.selected).map((option) => tidy(option.label));
    const expanded = isExpanded(field, role);
    const states = {
      checked: field.checked || says("checked") || says("pressed"),
      selected: says("selected"),
      expanded,
      collapsed: expanded === false,
      disabled: field.matches(":disabled") || says("disabled"),
      focused: field === agent.focused(),
    };
    return {
      role,
      name: nameOf(field, takesText || role === "select" ? "" : text),
      value: takesText ? (agent.hasValue(field) ? field.value : text) : chosen.join(", "),
      options: options.map((option) => tidy(option.label)),
      states: Object.keys(states).filter((state) => states[state]),
      takes_text: takesText,
      index: agent.listed.push(element) - 1,
    };
  }

  /** Whether a field's text is in `value`. Other editable elements contain it, and a list item's `value` is its number. */
  agent.hasValue = (field) => field.matches("input, textarea");
  agent.takesText = (field) =>
    field.tagName === "INPUT"
      ? ![...BUTTON_INPUTS, "checkbox", "radio", "file"].includes(field.type)
      : field.tagName === "TEXTAREA" || Boolean(field.isContentEditable);

  /** Lists the lines of text, controls and frames, in reading order. `skip` is a selector for what to leave out. */
  agent.list = (skip) => {
    agent.listed = [];
    const found = { above: false, below: false, scrolls: [] };
    const range = document.createRange();

    function isOnScreen(box) {
      found.above ||= box.bottom <= 0 && box.bottom > -scrollY - innerHeight && box.height > 1;
      found.below ||= box.top >= innerHeight;
      return box.bottom > 0 && box.top < innerHeight && box.right > 0 && box.left < innerWidth;
    }

    function walk(node, showsText, isClosed = false) {
      if (node.nodeType === Node.TEXT_NODE) {
        if (!node.data.trim()) return [" "];
        range.selectNodeContents(node);
        const box = range.getBoundingClientRect();
        return showsText && box.width && isOnScreen(box) ? [node.data.replaceAll("\t", " ")] : [];
      }
      if (node.nodeType !== Node.ELEMENT_NODE || node.inert || (skip && node.matches(skip))) return [];
      const style = getComputedStyle(node);
      // An element with `display: contents` has no box, so only its parent tells whether it is drawn.
      if (style.display === "contents" ? isClosed && node.tagName !== "SUMMARY" : !node.checkVisibility()) return [];
      if (node.scrollTop) found.scrolls.push(Math.round(node.scrollTop));
      const isSeen = () => isShown(node) && isOnScreen(node.getBoundingClientRect());
      if (node.tagName === "IFRAME" || node.tagName === "FRAME") {
        return isSeen() ? [{ frame: agent.listed.push(node) - 1 }] : [];
      }
      const role = roleOf(node);
      const labelled = node.tagName === "LABEL" && !role && (node.control ?? node.nextElementSibling);
      const isName = labelled && labelsOf(labelled).includes(node);
      const isVisible = style.visibility === "visible";
      // Text that is directly inside these still has a box on screen, though it is not drawn.
      const hidesText = node.matches("details:not([open])") || hidesContents(style);
      const children = node.matches("select, textarea") ? [] : [...childrenOf(node)];
      const inner = children.flatMap((child) => walk(child, isVisible && !isName && !hidesText, hidesText));
      if (node.tagName === "IMG" && node.alt && isSeen()) inner.push(` ${tidy(node.alt)} `);
      const controls = inner.filter((item) => item && typeof item === "object");
      if (role || (!controls.length && looksClickable(node, style))) {
        const text = tidy(inner.map((item) => (typeof item === "string" ? item : " ")).join(""));
        if ((role || text.length <= LONGEST_CLICKABLE) && isSeen()) {
          return [describe(node, role ?? "clickable", text), ...controls];
        }
      }
      if (style.display === "table-cell") {
        // After a control or a block, a tab would start the next line, and so look like an empty cell.
        const last = inner.findLast((item) => typeof item !== "string" || item.trim());
        return typeof last === "object" ? inner : [...inner, "\t"];
      }
      const isInline = /^(inline|contents)/.test(style.display) && node.tagName !== "BR";
      return isInline ? inner : [null, ...inner, null]; // null ends a line.
    }

    const items = [""];
    for (const item of document.body ? walk(document.body, true) : []) {
      if (typeof item === "string") items[items.length - 1] += item;
      else items.push(item, "");
    }
    found.scrolls.push(Math.round(scrollY));
    return { ...found, items: items.map((item) => (typeof item === "string" ? tidyLine(item) : item)).filter(Boolean) };
  };

  /** Returns the element at a point, followed by its ancestors. */
  agent.under = (x, y) => {
    let hit = document.elementFromPoint(x, y);
    for (let inner; hit && (inner = rootOf(hit)?.elementFromPoint(x, y)) && inner !== hit; ) hit = inner;
    const chain = [];
    for (; hit; hit = parentOf(hit)) chain.push(hit);
    return chain;
  };

  /** Returns a point at which a click would reach the element, or the reason why there is none. */
  agent.aim = (index) => {
    const element = agent.listed?.[index];
    if (!element?.isConnected || !isShown(element)) return "is no longer on the page";
    element.scrollIntoView({ block: "nearest", inline: "nearest", behavior: "instant" });
    const isOwn = (hit) => hit === element || hit.control === element || hit === element.getRootNode().host;
    const isHit = ([x, y]) => agent.under(x, y).some((hit, depth) => isOwn(hit) && (!depth || !rootOf(hit)));
    const shares = [0.5, 0.15, 0.85];
    const points = [...element.getClientRects()].flatMap((box) =>
      shares.flatMap((across) => shares.map((down) => [box.x + across * box.width, box.y + down * box.height])),
    );
    return points.find(isHit) ?? "is covered by something else";
  };

  /** Scrolls the page, or else the largest pane that can move, by most of its height. Returns whether anything moved. */
  agent.scroll = (sign) => {
    const room = (box) => (sign < 0 ? box.scrollTop : box.scrollHeight - box.clientHeight - box.scrollTop);
    const isPane = (box) => room(box) >= 1 && /auto|scroll/.test(getComputedStyle(box).overflowY) && isShown(box);
    const all = (root) => [...root.querySelectorAll("*")].flatMap((e) => (rootOf(e) ? [e, ...all(rootOf(e))] : e));
    const area = (box) => box.clientWidth * box.clientHeight;
    const panes = all(document).filter(isPane).sort((one, other) => area(other) - area(one));
    return [document.scrollingElement, ...panes].some((box) => {
      const before = box.scrollTop;
      box.scrollBy({ top: sign * 0.8 * box.clientHeight, behavior: "instant" });
      return box.scrollTop !== before;
    });
  };
})();
