import { CannotClean } from "../../session/CannotClean.js"
import type { Run } from "../../session/Wire.js"
import type { Classify } from "../../sqltext/classify.js"
import { changesData, quote, runsOthers } from "./repeats.js"
import { mayCall, mayRunHiddenCode, type Step } from "./steps.js"

/** False only where the server counts the triggers that a session has reached, and says that there were none. */
const mayHaveRunTrigger = async (run: Run): Promise<boolean> => {
  const text = "SHOW SESSION STATUS WHERE Variable_name REGEXP '^(Executed_triggers|Table_open_cache_triggers_)'"
  const counters = await run({ text })
  return counters.length === 0 || counters.some(([, count]) => count !== "0")
}

/** The steps that may have run stored code: a routine, a trigger, or a function behind a view. */
export const findHiddenCode = async (steps: ReadonlyArray<Step>, run: Run, classify: Classify): Promise<Set<Step>> => {
  const candidates = steps.filter((step) => mayRunHiddenCode(step, classify) || mayCall.has(classify(step.text).verb))
  // The usual set-up has nothing but SET name = value, and needs no look at the catalog.
  if (candidates.every((step) => !mayRunHiddenCode(step, classify) && /^\s*set\b[^(]*$/i.test(step.text)))
    return new Set()
  const hasTriggers = await mayHaveRunTrigger(run)
  const rows = await run({
    text: `SELECT LOWER(ROUTINE_NAME), 'ROUTINE' FROM information_schema.ROUTINES UNION ALL
      SELECT LOWER(TABLE_NAME), TABLE_TYPE FROM information_schema.TABLES WHERE TABLE_TYPE IN ('VIEW', 'BASE TABLE') LIMIT 1000000`
  })
  const stored = new Set(rows.map(([name, kind]) => `${kind} ${name}`))
  const reachesCode = ({ text, changedSession }: Step): boolean => {
    const { verb } = classify(text)
    const names = [...text.toLowerCase().matchAll(/(?:`([^`]+)`|([\w$\u0080-\uffff]+))(\s*\()?/g)]
    const isCode = ([, quotedName, word, bracket]: RegExpExecArray): boolean => {
      const is = (kind: string): boolean => stored.has(`${kind} ${quotedName ?? word}`)
      return is("VIEW") || (!!bracket && is("ROUTINE")) || (hasTriggers && changesData.has(verb) && is("BASE TABLE"))
    }
    return (
      (changedSession && mayRunHiddenCode({ text, changedSession }, classify)) ||
      runsOthers.has(verb) ||
      names.some(isCode)
    )
  }
  return new Set(candidates.filter(reachesCode))
}

/**
 * For a user who may not list variables. The pool cannot know the names of those that stored code has set, and running
 * that code again could give other values.
 */
export const refuseHiddenVariables = (hiddenCode: ReadonlySet<Step>): void => {
  for (const { text } of hiddenCode) {
    throw new CannotClean(
      `${quote(text)} in the connection's set-up may set variables through a routine, trigger or view, and this user may not list them`,
      "GRANT SELECT ON performance_schema.user_variables_by_thread, with performance_schema on"
    )
  }
}
