import { cannotRestore, confirmLost, findLost, type TemporaryState } from "../session/CannotClean.js"
import type { Statement } from "../session/Wire.js"
import type { Classify } from "../sqltext/classify.js"
import { redact } from "../sqltext/redact.js"
import { split } from "../sqltext/split.js"
import { Scanner, words } from "../sqltext/tokens.js"

/** How a set-up is tried again on a cleaned session. */
export interface Rehearsal {
  readonly classify: Classify
  readonly clean: () => unknown
  /** For a query or call that changes the session in a way that cannot be restored by value. */
  readonly mayBeNeeded: (text: string) => boolean
  /** Rejects if the statement fails, as it must when it writes though `readOnly` is set. */
  readonly attempt: (statement: Statement, readOnly: boolean) => Promise<unknown>
  readonly readState: () => Promise<TemporaryState>
}

const shapesSession = words("set reset prepare declare")
const calls = words("select with do call")
const makesTemporary = /^\s*((create|select)\b[^(]*\b|select\b[^]*\binto\s+)(temp|temporary|pg_temp)\b/i
const changesData = words("insert update delete merge execute")
const changesSchema = words("create alter grant revoke")
const removes =
  /^\s*(?:truncate(?:\s+table)?(?:\s+only)?|drop\s+(?:table|view|index|sequence)(?:\s+if\s+exists)?)\s+((?:"[^"]+"|[\w$.])+(?:\s*,\s*(?:"[^"]+"|[\w$.])+)*)(?:\s+(?:restart|continue|identity|cascade|restrict))*\s*$/i

/** The tables and the like that a statement empties or drops. */
export const removedBy = (text: string): Array<string> => removes.exec(text)?.[1]!.split(",") ?? []

/** Without the comments before it, which the patterns here do not expect. */
export const fromFirstWord = (text: string): string => {
  const token = new Scanner(text, "postgres")
  token.nextSignificant()
  return text.slice(token.start)
}

const succeeds = (work: Promise<unknown>): Promise<boolean> => work.then(() => true).catch(() => false)

/**
 * The statements of a set-up that must run again after each cleaning. Those that write are left out, and it is the
 * server that says which do. It rejects if the rest do not give the temporary objects that the session has now.
 */
export const chooseRepeats = async (
  setUp: ReadonlyArray<Statement>,
  { classify, clean, mayBeNeeded, attempt, readState }: Rehearsal
): Promise<Array<Statement>> => {
  const all = setUp.flatMap(
    ({ text, values }) =>
      split(text, "postgres")?.map((part): Statement => ({ text: fromFirstWord(part.text), values })) ?? []
  )
  const statements = all.slice(all.findLastIndex(({ text }) => /^\s*discard\s+all\b/i.test(text)) + 1)
  const hasTemporary = statements.some(({ text }) => makesTemporary.test(text))
  const isRepeated = (statement: Statement, strictly: boolean): Promise<boolean> | false => {
    const { text } = statement
    const { verb, plain, mayWrite, maySet } = classify(text)
    const works = (readOnly: boolean): Promise<boolean> => succeeds(attempt(statement, readOnly))
    if (makesTemporary.test(text) || removedBy(text).length > 0) return works(false)
    // A read-only transaction may still fill a temporary table.
    if (changesData.has(verb)) return (hasTemporary || !strictly) && works(true)
    // DEALLOCATE ALL would take the pool's own statements too.
    if (verb === "deallocate") return !/\ball\s*$/i.test(text) && works(true)
    if (shapesSession.has(verb) && !plain) return works(strictly)
    if (calls.has(verb) && (mayBeNeeded(text) || (!strictly && (mayWrite || maySet)))) return works(strictly)
    return changesSchema.has(verb) && !strictly && works(false)
  }
  const rehearse = async (strictly: boolean): Promise<Array<Statement>> => {
    const repeats: Array<Statement> = []
    await clean()
    for (const statement of statements) if (await isRepeated(statement, strictly)) repeats.push(statement)
    return repeats
  }

  const wanted = await readState()
  for (let strictly = true; ; strictly = false) {
    const repeats = await rehearse(strictly)
    const leftOut = statements.filter((it) => !repeats.includes(it) && !/^\s*(begin|start|commit)\b/i.test(it.text))
    if (leftOut.length === 0) return repeats
    const first = await readState()
    if (!findLost(wanted, first)) return repeats
    const repeatAndRead = (): Promise<TemporaryState> => rehearse(strictly).then(readState)
    if (!findLost(wanted, first, await repeatAndRead())) return repeats
    if (strictly) continue
    const lost = await confirmLost(wanted, first, repeatAndRead)
    if (!lost) return repeats
    throw cannotRestore(
      lost,
      leftOut.map(({ text }) => `"${redact(text, "postgres").trim()}"`)
    )
  }
}
