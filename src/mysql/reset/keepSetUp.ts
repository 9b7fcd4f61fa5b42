// Learns what a connection's set-up (`init_connect` and `onConnect`) has left, so that every cleaning brings it back.
import { CannotClean, refuseRows } from "../../session/CannotClean.js"
import type { Statement } from "../../session/Wire.js"
import { readAssignments, readStoppedClock, readVariables, ROLE, setRole, type Variables } from "./baseline.js"
import { chooseRepeats } from "./chooseRepeats.js"
import type { CleaningCommands, LoginState, Rebuild } from "./Cleaner.js"
import type { HiddenChanges } from "./HiddenChanges.js"
import { findHiddenCode, refuseHiddenVariables } from "./hiddenCode.js"
import { areAllNamed, countObjects, hasAny } from "./objectCounts.js"
import { overrides, type Repeat } from "./repeats.js"
import { type Step, stepsOf } from "./steps.js"
import { creating, namesIn, PORTABLE_TEXT, readDefinitions, readRefill, readRoutineTexts } from "./temporaryTables.js"
import type { Leftovers } from "./trials.js"
import { isRefusal, type NewConnection, tryCleaning } from "./tryCleaning.js"
import { readUserVariables } from "./userVariables.js"

/** A set-up's statements, and the system variables with which it ended. */
interface SetUp {
  readonly steps: ReadonlyArray<Step>
  readonly texts: ReadonlyArray<string>
  readonly variables: Variables
}

const readLeftovers = async (connection: NewConnection, { steps, texts, variables }: SetUp): Promise<Leftovers> => {
  const { run, classify } = connection
  const clock = await readStoppedClock(run, variables)
  const userVariables = await readUserVariables(connection, variables, texts)
  const objects = await countObjects(run, texts)
  const hasTables = objects.tables > 0
  const hiddenCode = hasTables || !userVariables.areAll ? await findHiddenCode(steps, run, classify) : new Set<Step>()
  if (!userVariables.areAll) refuseHiddenVariables(hiddenCode)
  const inRoutines = hasTables && hiddenCode.size > 0 ? await readRoutineTexts(run) : []
  const tables = hasTables ? await readDefinitions(run, namesIn([...texts, ...inRoutines])) : new Map<string, string>()
  const refill = await readRefill(run, tables).catch(refuseRows)
  return { clock, userVariables, objects, hiddenCode, tables, refill }
}

const findRepeats = (
  connection: NewConnection,
  { steps, texts, variables }: SetUp,
  wanted: Leftovers,
  login: LoginState
): Promise<Array<Repeat>> => {
  const { run, classify, client, cleaner } = connection
  // A reset keeps the database, so the repeats must first go back to the one in which the set-up began.
  const leavesDatabase = cleaner.database && texts.some((text) => classify(text).verb === "use")
  const goBack = leavesDatabase ? stepsOf(`USE ${client.escapeId(cleaner.database)}`, false) : []
  return chooseRepeats([...goBack, ...steps], {
    run,
    classify,
    variables,
    wanted,
    restart: () => cleaner.reset(login.restore),
    readUserVariables: () => readUserVariables(connection, variables, texts)
  })
}

const planRebuild = async (
  connection: NewConnection,
  setUp: SetUp,
  left: Leftovers,
  commands: CleaningCommands,
  login: LoginState
): Promise<Rebuild> => {
  const { steps, texts, variables } = setUp
  // Tables alone can be made from their definitions, with no statement of the set-up run again.
  const hasOnlyTables = !left.objects.others.some(Boolean) && areAllNamed(steps, left.tables, left.objects.tables)
  const creates = hasOnlyTables ? creating(left.tables) : undefined
  const repeats = creates ? [] : await findRepeats(connection, setUp, left, login)

  const after: Array<string> = []
  if (left.refill.length > 0) {
    const settings = `${PORTABLE_TEXT}, ${overrides(variables, true).join(", ")}`
    after.push("SET NAMES utf8mb4", settings, ...(creates ?? []), ...left.refill)
  }
  const changesRole = variables.get(ROLE) !== login.variables.get(ROLE) || texts.some((text) => /\brole\b/i.test(text))
  if (variables.has(ROLE) && changesRole) after.push(setRole(variables))
  // The repeats may have needed a variable that the set-up went on to clear.
  const { values } = await readUserVariables(connection, variables, texts)
  const cleared = [...values.keys()].filter((name) => !left.userVariables.values.has(name))
  if (cleared.length > 0) after.push(`SET ${cleared.map((name) => `${name} = NULL`).join(", ")}`)
  return { login, repeats, after: [...after.map((sql) => connection.pipeline.encode(sql)), commands.restore.at(-1)!] }
}

const learn = async (connection: NewConnection, setUp: SetUp): Promise<void> => {
  const { run, cleaner } = connection
  const { texts, variables } = setUp
  const left = texts.length > 0 ? await readLeftovers(connection, setUp) : undefined
  const needsRebuild = left !== undefined && hasAny(left.objects)

  // System and user variables come back by value. A bare reset shows which ones differ from the defaults.
  if (left) await cleaner.reset()
  const defaults = left ? await readVariables(run) : variables
  const touched = needsRebuild ? [...texts, ...overrides(variables, false), PORTABLE_TEXT] : texts
  const { chosen, all } = await readAssignments(run, variables, defaults, touched)
  const extras = left ? [...Array.from(left.userVariables.values, (pair) => pair.join(" = ")), ...left.clock] : []
  const assignments = { chosen: [...chosen, ...extras], all: [...all, ...extras] }
  const commands = await tryCleaning(connection, variables, assignments)
  const login = cleaner.rememberLogin({ variables, restore: commands.restore })
  if (!needsRebuild) return

  // Temporary tables, locks and prepared statements have to be made again.
  cleaner.use(commands, await planRebuild(connection, setUp, left, commands, login))
  await cleaner.clean(run)
}

/** Has every cleaning bring back the session's present state, which `statements` have led to. Tries that once. */
export const keepSetUp = async (
  connection: NewConnection,
  statements: ReadonlyArray<Statement>,
  hiddenChanges: HiddenChanges
): Promise<void> => {
  const { run, client, cleaner } = connection
  cleaner.forgetSetUp()
  try {
    const variables = await readVariables(run)
    const steps = [
      ...stepsOf(variables.get("init_connect")!, false),
      ...statements.flatMap((statement) =>
        stepsOf(client.format(statement.text, statement.values as Array<never>), hiddenChanges.has(statement))
      )
    ]
    await learn(connection, { steps, texts: steps.map(({ text }) => text), variables })
  } catch (error) {
    if (!isRefusal(error)) throw error
    throw new CannotClean(`the server refuses a part of the cleaning (${(error as Error).message})`, undefined, error)
  }
}
