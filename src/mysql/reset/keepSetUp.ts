// Learns what a connection's set-up (`init_connect` and `onConnect`) has left, so that every cleaning brings it back.
import { CannotClean, refuseRows } from "../../session/CannotClean.js"
import type { Run, Statement } from "../../session/Wire.js"
import { readAssignments, readStoppedClock, readVariables, ROLE, setRole, type Variables } from "./baseline.js"
import { chooseRepeats } from "./chooseRepeats.js"
import type { CleaningCommands, LoginState, Rebuild } from "./Cleaner.js"
import type { HiddenChanges } from "./HiddenChanges.js"
import { findHiddenCode, refuseHiddenVariables } from "./hiddenCode.js"
import { areAllNamed, countObjects, hasAny } from "./objectCounts.js"
import { makesTemporary, overrides, type Repeat } from "./repeats.js"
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
  const objects = await countObjects(run, texts, connection.cleaner.ownGroups)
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
  login: LoginState,
  copies: ReadonlyArray<Buffer>
): Promise<Array<Repeat>> => {
  const { run, classify, client, cleaner, pipeline } = connection
  // A reset keeps the database, so the repeats must first go back to the one in which the set-up began.
  const leavesDatabase = cleaner.database && texts.some((text) => classify(text).verb === "use")
  const goBack = leavesDatabase ? stepsOf(`USE ${client.escapeId(cleaner.database)}`, false) : []
  return chooseRepeats([...goBack, ...steps], {
    run,
    classify,
    variables,
    wanted,
    ownGroups: cleaner.ownGroups,
    restart: async () => {
      await cleaner.reset(login.restore)
      for (const bytes of copies) await pipeline.ask(bytes)
    },
    readUserVariables: () => readUserVariables(connection, variables, texts)
  })
}

/** The statements that run `statements` under the set-up's settings, in which values read back the same. */
const withPortableText = async (
  run: Run,
  { variables }: SetUp,
  login: LoginState,
  statements: ReadonlyArray<string>
): Promise<Array<string>> => {
  const portable = `${PORTABLE_TEXT}, ${overrides(variables, true).join(", ")}`
  // A table takes some settings on when it is made, such as max_heap_table_size.
  const ofSetUp = (await readAssignments(run, variables, login.variables, [])).chosen
  const ofLogin = (await readAssignments(run, login.variables, variables, [portable])).chosen
  return [`SET ${ofSetUp.join(", ")}`, "SET NAMES utf8mb4", portable, ...statements, `SET ${ofLogin.join(", ")}`]
}

/** Makes the tables from their definitions, so that only the statements for locks and the like run again. */
const planCopies = async (
  connection: NewConnection,
  setUp: SetUp,
  left: Leftovers,
  login: LoginState
): Promise<Pick<Rebuild, "copies" | "repeats"> | undefined> => {
  const creates = left.tables.size > 0 && areAllNamed(setUp.steps, left) ? creating(left.tables) : undefined
  if (!creates) return undefined
  const statements = await withPortableText(connection.run, setUp, login, [...creates, ...left.refill])
  const copies = statements.map((sql) => connection.pipeline.encode(sql))
  if (!left.objects.others.some(Boolean)) return { copies, repeats: [] }
  const steps = setUp.steps.filter(({ text }) => !makesTemporary.test(text))
  const rest = { ...left, tables: new Map<string, string>(), objects: { ...left.objects, tables: 0 } }
  // One routine may make a table and also take a lock. That has to run again as a whole.
  return findRepeats(connection, { ...setUp, steps }, rest, login, copies).then(
    (repeats) => ({ copies, repeats }),
    (error) => (error instanceof CannotClean ? undefined : Promise.reject(error))
  )
}

const planRebuild = async (
  connection: NewConnection,
  setUp: SetUp,
  left: Leftovers,
  commands: CleaningCommands,
  login: LoginState
): Promise<Rebuild> => {
  const { texts, variables } = setUp
  const copied = await planCopies(connection, setUp, left, login)
  const { copies, repeats } = copied ?? { copies: [], repeats: await findRepeats(connection, setUp, left, login, []) }

  // Copies are filled before the repeats, which may read them. Of those repeats, only stored code can change their rows.
  const runsCode = ({ text }: Repeat): boolean => [...left.hiddenCode].some((step) => step.text === text)
  const refills = left.refill.length > 0 && (copied ? repeats.some(runsCode) : repeats.length > 0)
  const after = refills ? await withPortableText(connection.run, setUp, login, left.refill) : []
  const changesRole = variables.get(ROLE) !== login.variables.get(ROLE) || texts.some((text) => /\brole\b/i.test(text))
  if (variables.has(ROLE) && changesRole) after.push(setRole(variables))
  // The repeats may have needed a variable that the set-up went on to clear.
  const { values } = await readUserVariables(connection, variables, texts)
  const cleared = [...values.keys()].filter((name) => !left.userVariables.values.has(name))
  if (cleared.length > 0) after.push(`SET ${cleared.map((name) => `${name} = NULL`).join(", ")}`)
  return {
    login,
    copies,
    repeats,
    after: [...after.map((sql) => connection.pipeline.encode(sql)), commands.restore.at(-1)!]
  }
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
  const login = cleaner.rememberLogin({ variables, restore: commands.restore, setsGroup: commands.setsGroup === true })
  if (!needsRebuild) return

  // Temporary tables, locks and prepared statements have to be made again.
  cleaner.use(commands, await planRebuild(connection, setUp, left, commands, login))
  await cleaner.clean(run)
}

/** Has every cleaning bring back the session's present state, which `statements` have led to. Tries that once, and gives the variables. */
export const keepSetUp = async (
  connection: NewConnection,
  statements: ReadonlyArray<Statement>,
  hiddenChanges: HiddenChanges
): Promise<Variables> => {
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
    return variables
  } catch (error) {
    if (!isRefusal(error)) throw error
    throw new CannotClean(`the server refuses a part of the cleaning (${(error as Error).message})`, undefined, error)
  }
}
