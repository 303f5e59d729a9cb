from django.http import HttpResponse
from django.urls import path

app_name = "board"
urlpatterns = [path("welcome/<str:secret>", lambda request, secret: HttpResponse(status=501), name="invitation")]
