import { type Run, type TextRow, tryAsking } from "../../session/Wire.js"

/** A query that gives one row. Of those that are asked together, only one may have values. */
export interface Question {
  readonly text: string
  readonly values?: ReadonlyArray<unknown>
  readonly columns: number
}

/**
 * Asks them in one round trip. A server that merely speaks the protocol may refuse some, and then each is asked by
 * itself. One that is refused gets `undefined`.
 */
export const askEach = async (run: Run, questions: ReadonlyArray<Question>): Promise<Array<TextRow | undefined>> => {
  const ask = (text: string, values: Question["values"]): Promise<TextRow | undefined> =>
    tryAsking(run, { text, values })
  const tables = questions.map(({ text }, index) => `(${text}) answer_${index}`)
  const all = await ask(`SELECT * FROM ${tables.join(", ")}`, questions.find(({ values }) => values)?.values)
  if (!all) return Promise.all(questions.map(({ text, values }) => ask(text, values)))
  const rest = [...all]
  return questions.map(({ columns }) => rest.splice(0, columns))
}
