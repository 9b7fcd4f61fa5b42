import * as Sentry from "@sentry/node"

const client = Sentry.init({
  dsn: process.env.SENTRY_DSN,
  tracesSampleRate: 1,
  sendClientReports: false,
  defaultIntegrations: false,
  integrations: [Sentry.postgresIntegration(), Sentry.mysql2Integration()]
})

client.on("spanEnd", (span) => {
  const { span_id: id, parent_span_id: parent, name, attributes, status } = Sentry.spanToJSON(span)
  console.log(JSON.stringify({ id, parent, name, text: attributes["db.query.text"], failed: status !== "ok" }))
})

globalThis.inSpan = (name, body) => Sentry.startNewTrace(() => Sentry.startSpan({ name }, body))
