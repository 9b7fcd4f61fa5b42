import type { Classify } from "../sqltext/classify.js"
import { split } from "../sqltext/split.js"
import { words } from "../sqltext/tokens.js"
import type { Statement } from "../session/Wire.js"

/** How a set-up is tried again on a cleaned session. */
export interface Rehearsal {
  readonly classify: Classify
  readonly clean: () => unknown
  /** For a query or call that changes the session in a way that cannot be restored by value. */
  readonly mayBeNeeded: (text: string) => boolean
  /** Rejects if the statement fails, as it must when it writes though `readOnly` is set. */
  readonly attempt: (statement: Statement, readOnly: boolean) => Promise<unknown>
  /** Whether the session has the temporary tables and the like that the set-up left. */
  readonly isRestored: () => Promise<boolean>
}

const shapesSession = words("set reset prepare declare")
const calls = words("select with do call")
const makesTemporary = /^\s*(create|select)\b[^(]*\b(temp|temporary|pg_temp)\b/i
const changesData = words("insert update delete merge")
const changesSchema = words("create alter grant revoke")

const succeeds = (work: Promise<unknown>): Promise<boolean> => work.then(() => true).catch(() => false)

/**
 * The statements of a set-up that must run again after each cleaning. Those that write are left out, and it is the
 * server that says which do.
 */
export const chooseRepeats = async (
  setUp: ReadonlyArray<Statement>,
  { classify, clean, mayBeNeeded, attempt, isRestored }: Rehearsal
): Promise<Array<Statement>> => {
  const statements = setUp.flatMap(
    ({ text, values }) => split(text, "postgres")?.map((part): Statement => ({ text: part.text, values })) ?? []
  )
  const hasTemporary = statements.some(({ text }) => makesTemporary.test(text))
  const isRepeated = (statement: Statement, strictly: boolean): Promise<boolean> | false => {
    const { verb, plain, callsRoutine } = classify(statement.text)
    const works = (readOnly: boolean): Promise<boolean> => succeeds(attempt(statement, readOnly))
    if (makesTemporary.test(statement.text)) return works(false)
    // A read-only transaction may still fill a temporary table.
    if (changesData.has(verb)) return (hasTemporary || !strictly) && works(true)
    if (shapesSession.has(verb) && !plain) return works(strictly)
    if (calls.has(verb) && (mayBeNeeded(statement.text) || (!strictly && callsRoutine))) return works(strictly)
    return changesSchema.has(verb) && !strictly && works(false)
  }
  const rehearse = async (strictly: boolean): Promise<Array<Statement>> => {
    const repeats: Array<Statement> = []
    await clean()
    for (const statement of statements) if (await isRepeated(statement, strictly)) repeats.push(statement)
    return repeats
  }
  const repeats = await rehearse(true)
  return (await isRestored()) ? repeats : rehearse(false)
}
