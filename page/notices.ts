// What the page says when it cannot show what its reader expects.
import { type View, view } from "./dom.js"
import type { Feed } from "./Feed.js"
import type { IncidentAddress } from "./link.js"
import { formatLength } from "./words.js"

export const staleNotice = ({ trouble, age }: Feed): View =>
  view(
    "div",
    { id: "trouble" },
    // A screen reader announces this once, rather than every second.
    trouble && view("span", { role: "alert" }, `Not updating. ${trouble} `),
    trouble && (age === undefined ? "There are no figures yet." : `These figures are ${formatLength(age)} old.`)
  )

/** Why the incident of a link is not among those of `instance`. */
export const whyLost = (link: IncidentAddress, instance: string, hasPool: boolean): string => {
  const subject = `This link is to incident ${link.incident} of pool "${link.pool}"`
  if (link.instance !== instance) {
    return `${subject} on ${link.instance}, but another instance, ${instance}, is answering. A process knows only its own incidents, and loses them when it stops. The page will show this one if its instance answers.`
  }
  return hasPool
    ? `${subject}, which is gone: a pool keeps only its latest incidents.`
    : `${subject}, but this page has no such pool.`
}

export const lostLinkNotice = (reason: string | undefined, dismiss: () => void): View =>
  view(
    "div",
    { id: "lost-link" },
    reason && view("span", { role: "alert" }, reason),
    reason && view("button", { onClick: dismiss }, "Dismiss")
  )
