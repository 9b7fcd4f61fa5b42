import type { Diagnosis, Verdict } from "../src/diagnostics/Diagnosis.js"
import { type View, view } from "./dom.js"
import type { Tense } from "./words.js"

/** What a pool's badge says. */
type State = Verdict | "recovering"

const gravity: Readonly<Record<State, number>> = {
  unreachable: 6,
  leak: 5,
  "lock-wait": 4,
  "many-statements": 4,
  "nested-acquire": 4,
  "held-idle": 4,
  "held-long": 4,
  "slow-queries": 4,
  "budget-spent": 4,
  closed: 3,
  suspended: 3,
  undersized: 3,
  full: 2,
  recovering: 1,
  healthy: 0
}

export const stateOf = ({ verdict, recovering }: Diagnosis): State => (recovering ? "recovering" : verdict)

export const worstFirst = (a: Diagnosis, b: Diagnosis): number => gravity[stateOf(b)] - gravity[stateOf(a)]

/** Only what is so now has a colour. */
export const badge = (state: State | "unknown", tense: Tense = "present"): View =>
  view("span", { class: `verdict ${tense === "past" ? "past" : state}` }, state)
