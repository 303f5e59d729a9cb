// Swagger UI, started from a file, since the board allows no inline script.
const domNode = document.getElementById("reference");

// It sends no calls: a stop that is tried out here would be a real one, with none of the board's confirmations.
SwaggerUIBundle({ domNode, url: domNode.dataset.schema, deepLinking: true, supportedSubmitMethods: [], validatorUrl: null });
