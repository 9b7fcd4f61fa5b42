import { type View, view } from "./dom.js"

const OUTCOME_MILLIS = 1_500

const writeClipboard = async (text: string): Promise<void> => {
  if (isSecureContext) return navigator.clipboard.writeText(text)
  // A page that is served without TLS has no clipboard object, and can copy only a selection.
  const source = Object.assign(document.createElement("pre"), { className: "offscreen", textContent: text })
  getSelection()!.selectAllChildren(document.body.appendChild(source))
  const isCopied = document.execCommand("copy")
  source.remove()
  if (!isCopied) throw new Error("refused")
}

/** Marks the button itself, since one whose line has gone is no longer redrawn. */
const showOutcome = (button: HTMLElement, outcome: string): void => {
  const announcer = document.getElementById("announcer")!
  button.dataset.outcome = announcer.textContent = outcome
  setTimeout(() => {
    delete button.dataset.outcome
    announcer.textContent = ""
  }, OUTCOME_MILLIS)
}

export const copyButton = (what: string, text: string, label = "Copy"): View => {
  const onClick = (button: HTMLElement): void =>
    void writeClipboard(text).then(
      () => showOutcome(button, "Copied"),
      () => showOutcome(button, "Not copied")
    )
  return view("button", { key: what, class: "copy", "aria-label": `Copy ${what}`, onClick }, view("span", {}, label))
}

/** A line of code with its Copy button. */
export const copyable = (what: string, lead: string, text: string): View =>
  view(
    "p",
    { key: `${what} ${text}`, class: "copyable" },
    view("span", {}, view("span", { class: "soft" }, lead && `${lead} `), view("code", {}, text)),
    copyButton(what, text)
  )
