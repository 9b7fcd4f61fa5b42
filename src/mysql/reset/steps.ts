// The statements of a set-up, one by one, and what their texts show.
import type { Classify } from "../../sqltext/classify.js"
import { split } from "../../sqltext/split.js"
import { Scanner, words } from "../../sqltext/tokens.js"
import { makesTemporary, runsOthers } from "./repeats.js"

/** One statement of a set-up. */
export interface Step {
  readonly text: string
  /** The server said that it changed the session, though its text does not show how. */
  readonly changedSession: boolean
}

export const changesSessionObjects =
  /^\s*(use|prepare|deallocate|drop\s+prepare|handler|lock|unlock|set\s+resource\s+group)\b/i
export const usesLock = /\b(get_lock|release_lock|release_all_locks)\s*\(/i
/** Statements with these verbs can reach a stored function. */
export const mayCall = words("set select with do insert update delete replace create")
const serverScopes = words("global persist persist_only")

/** Takes a SET or CREATE out of a comment that the server executes, which is how a dump writes them. */
export const uncomment = (text: string): string =>
  text.replace(/^\s*\/\*M?!\d*\s*((?:set|create)\b[^]*?)\*\/[\s;]*$/i, "$1")

/** For a SET: whether it changes the server or an account, or runs another statement. */
export const reachesBeyondSession = (text: string): boolean => {
  for (const token = new Scanner(text, "mysql"); token.nextSignificant();)
    if (
      token.kind === "unsure" ? /global|persist/i.test(text) : token.kind === "word" && serverScopes.has(token.folded)
    )
      return true
  return /^set (password|default role|statement) /.test(split(text, "mysql")?.[0]?.head ?? "")
}

/** The patterns in this folder expect no comments. Hints, and comments that the server executes, stay. */
const withoutComments = (text: string): string => {
  let result = ""
  for (const token = new Scanner(text, "mysql"); token.next();)
    result += token.kind === "gap" && token.text.trim() && !token.text.startsWith("/*+") ? " " : token.text
  return result
}

export const stepsOf = (text: string, changedSession: boolean): Array<Step> =>
  (split(text, "mysql") ?? [{ text }]).map((part) => ({ text: withoutComments(part.text), changedSession }))

/** Whether the step may run stored code, going by its text and by what the server said of it. */
export const mayRunHiddenCode = ({ text, changedSession }: Step, classify: Classify): boolean => {
  const { transaction, verb, callsRoutine } = classify(text)
  // In a list of columns, what looks like a call is a name or a type.
  const fillsTemporary = makesTemporary.test(text) && /\bselect\b/i.test(text)
  if (transaction !== "same" || (verb === "create" && !fillsTemporary)) return false
  return changedSession || runsOthers.has(verb) || (mayCall.has(verb) && callsRoutine)
}
