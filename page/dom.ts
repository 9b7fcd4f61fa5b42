// Redraws in place, so that a reader's selection and focus outlast each update. Strings only ever become text nodes.

export interface View {
  readonly tag: string
  /** Views with one key are the same element from one drawing to the next. */
  readonly key: string | undefined
  readonly attributes: Readonly<Record<string, string>>
  readonly onClick: ((button: HTMLElement) => void) | undefined
  readonly children: ReadonlyArray<Child>
}

/** An element is placed as it is. */
export type Child = View | HTMLElement | string

interface Options {
  readonly key?: string
  readonly onClick?: (button: HTMLElement) => void
  readonly [attribute: string]: string | View["onClick"]
}

export const view = (
  tag: string,
  { key, onClick, ...attributes }: Options,
  ...children: Array<Child | false | undefined>
): View => ({
  tag,
  key,
  onClick,
  attributes: attributes as View["attributes"],
  children: children.filter((child): child is Child => Boolean(child))
})

const keys = new WeakMap<Node, string>()

const isSelected = (node: Node): boolean => {
  const selection = getSelection()
  return selection !== null && !selection.isCollapsed && selection.containsNode(node, true)
}

/** What a reader is about to copy stays, marked as gone, until they let go of it. */
const isInUse = (node: HTMLElement): boolean =>
  node.matches("p, li, .lock-chain") &&
  (isSelected(node) || node.contains(document.activeElement) || node.querySelector("button:hover") !== null)

/** Updates text word by word, so that a selection survives changes around it. */
const setText = (node: Text, text: string): void => {
  if (node.data === text) return
  const [old, words] = [node.data.split(" "), text.split(" ")]
  if (old.length !== words.length) {
    let same = 0
    while (same < text.length && node.data[same] === text[same]) same++
    return node.replaceData(same, node.length - same, text.slice(same))
  }
  let offset = 0
  words.forEach((word, index) => {
    if (word !== old[index]) node.replaceData(offset, old[index]!.length, word)
    offset += word.length + 1
  })
}

const update = (node: Node | undefined, child: Child): Node => {
  if (child instanceof HTMLElement) return child
  if (typeof child === "string") return node ? (setText(node as Text, child), node) : new Text(child)
  const element = (node as HTMLElement | undefined) ?? document.createElement(child.tag)
  for (const [name, value] of Object.entries({ class: "", ...child.attributes })) {
    if ((element.getAttribute(name) ?? "") !== value) element.setAttribute(name, value)
  }
  element.onclick = child.onClick ? () => child.onClick!(element) : null
  draw(element, child.children)
  return element
}

export const draw = (parent: HTMLElement, children: ReadonlyArray<Child>): void => {
  const known = new Map([...parent.childNodes].map((node) => [keys.get(node), node]))
  let unkeyed = 0
  const nodes = children.map((child) => {
    const own =
      typeof child === "string" ? "text" : child instanceof HTMLElement ? "element" : `${child.tag} ${child.key}`
    const key = typeof child === "object" && "key" in child && child.key !== undefined ? own : `${unkeyed++} ${own}`
    const node = update(known.get(key), child)
    keys.set(node, key)
    return node
  })
  for (const node of known.values()) {
    if (nodes.includes(node)) continue
    if (node instanceof HTMLElement && isInUse(node)) node.classList.add("gone")
    else node.remove()
  }
  // To move a node would drop its selection or focus, so the others move round it.
  const place = (node: Node, index: number): boolean =>
    node.parentNode === parent &&
    (index === 0 || Boolean(nodes[index - 1]!.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING))
  nodes.forEach((node, index) => {
    if (place(node, index)) return
    const stays = node.parentNode === parent && (isSelected(node) || node.contains(document.activeElement))
    const misplaced = nodes
      .slice(0, index)
      .filter((other) => node.compareDocumentPosition(other) & Node.DOCUMENT_POSITION_FOLLOWING)
    if (stays) for (const other of misplaced) parent.insertBefore(other, node)
    else parent.insertBefore(node, index === 0 ? parent.firstChild : nodes[index - 1]!.nextSibling)
  })
}
